//! Files that are written as the simulation goes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::Error;

/// It keeps its first error for `close`, so that the model need not handle any.
pub struct Output {
    path: PathBuf,
    file: io::Result<BufWriter<File>>,
}

pub fn make_folder(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path).map_err(|it| Error::in_file(path, format!("cannot be made: {it}")))
}

impl Output {
    pub fn create(path: &Path) -> Result<Self, Error> {
        let file = File::create(path);
        let file = file.map_err(|it| Error::in_file(path, format!("cannot be written: {it}")))?;
        Ok(Self { path: path.into(), file: Ok(BufWriter::new(file)) })
    }

    pub fn create_apart_from(
        path: &Path,
        inputs: impl IntoIterator<Item = PathBuf>,
    ) -> Result<Self, Error> {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let ours = identity(path);
        if ours.is_some() && inputs.into_iter().any(|input| identity(&input) == ours) {
            return Err(Error::in_file(path, "is also an input; write to another file"));
        }
        Self::create(path)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        if let Ok(file) = &mut self.file
            && let Err(error) = file.write_all(bytes)
        {
            self.file = Err(error);
        }
    }

    pub fn close(self) -> Result<(), Error> {
        let flushed = self.file.and_then(|mut file| file.flush());
        flushed.map_err(|it| Error::Failed(format!("cannot write {}: {it}", self.path.display())))
    }
}

//! Loads DOCA on first use, so that one build serves machines with and without it.
//!
//! The macros here declare its ABI. With the `sdk` feature, the compiler compares each declaration
//! with the SDK's own.

use std::ffi::{CStr, CString, c_void};
use std::io;
use std::sync::OnceLock;

use crate::sys::{self, Functions};

/// Structures that only DOCA looks into.
macro_rules! opaque {
    ($($name:ident)*) => {$(
        #[cfg(not(feature = "sdk"))]
        #[repr(C)]
        pub struct $name([u8; 0]);
        #[cfg(feature = "sdk")]
        pub use self::sdk::$name;
    )*};
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {$(
        pub const $name: u32 = $value;
        #[cfg(feature = "sdk")]
        const _: () = assert!($name == sdk::$name);
    )*};
}

macro_rules! functions {
    ($($library:literal {
        $($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*
    })*) => {
        pub struct Functions {
            $($($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*)*
        }

        impl Functions {
            pub fn bind() -> Result<Self, String> {
                Ok(Self {$($($name: {
                    let address = crate::library::symbol($library, stringify!($name))?;
                    type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
                    #[cfg(feature = "sdk")]
                    const _: Function = sdk::$name;
                    // SAFETY: this is the function's signature in DOCA 3.
                    unsafe { std::mem::transmute::<*mut c_void, Function>(address) }
                },)*)*})
            }
        }

        $($(
            #[inline]
            pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps the function's contract.
                unsafe { (crate::library::functions().$name)($($argument),*) }
            }
        )*)*
    };
}

const CURE: &str = "install the runtime libraries of DOCA 3.0 or later";

static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();

pub fn symbol(library: &str, name: &str) -> Result<*mut c_void, String> {
    let text = |text: String| CString::new(text).expect("no name has a NUL");
    // DOCA 3.0 kept the names that its libraries had in version 2.
    let files = [".2", ".3", ""].map(|version| text(format!("libdoca_{library}.so{version}")));
    // SAFETY: the names are C strings, and these libraries may be loaded at any time.
    let address = unsafe {
        let mut handles = files.iter().map(|file| libc::dlopen(file.as_ptr(), libc::RTLD_NOW));
        let Some(handle) = handles.find(|it| !it.is_null()) else {
            return Err(format!("libdoca_{library} cannot be loaded; {CURE}"));
        };
        libc::dlsym(handle, text(name.into()).as_ptr())
    };
    if address.is_null() { Err(format!("this DOCA has no {name}; {CURE}")) } else { Ok(address) }
}

/// For after `load`, which every object of this crate has been through.
#[inline]
pub fn functions() -> &'static Functions {
    FUNCTIONS.get().and_then(|it| it.as_ref().ok()).expect("DOCA is loaded")
}

fn start() -> Result<(), String> {
    FUNCTIONS.get_or_init(Functions::bind).as_ref()?;
    // SAFETY: DOCA is loaded, its version is a static string, and the log keeps to standard error.
    unsafe {
        let version = CStr::from_ptr(sys::doca_version_runtime()).to_string_lossy();
        if version.split('.').next().and_then(|major| major.parse::<u32>().ok()) < Some(3) {
            return Err(format!("DOCA {version} is too old; {CURE}"));
        }
        // Its errors are mere codes, and only the log gives their causes.
        let log = get!(doca_log_backend_create_with_fd_sdk(libc::STDERR_FILENO));
        log.and_then(|log| call!(doca_log_backend_set_sdk_level(log, sys::DOCA_LOG_LEVEL_WARNING)))
            .map_err(|failure| io::Error::from(failure).to_string())
    }
}

/// Fails, with cause and cure, unless DOCA is here.
pub fn load() -> io::Result<()> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    OUTCOME.get_or_init(start).clone().map_err(io::Error::other)
}

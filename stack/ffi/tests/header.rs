use std::fs;

#[test]
fn the_header_is_what_the_source_says() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    let (file, mut header) = ("include/offpath.h", Vec::new());
    bindings.unwrap().write(&mut header);
    if fs::read(file).unwrap() != header {
        fs::write(file, header).unwrap();
        panic!("{file} was out of date, and has been written again");
    }
}

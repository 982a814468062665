#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    offpath_fuzz::http::check(input);
});

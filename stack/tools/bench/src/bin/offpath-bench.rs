//! The round trip between two Offpath functions, named `ping` and `pong`.
#![forbid(unsafe_code)]

use std::time::Duration;

use anyhow::Result;
use offpath_bench::{Role, measure, number_in, start};
use offpath_function::{Buffer, Error, Function};

fn main() -> Result<()> {
    let (role, size) = start()?;
    let function = Function::attach()?;
    if let Role::Pong = role {
        while let Ok((mut request, responder)) = function.recv() {
            if let Ok(number) = number_in(&request.payload) {
                request.payload[..8].copy_from_slice(&(number + 1).to_le_bytes());
            }
            responder.reply(Ok(request.payload));
        }
        return Ok(());
    }
    let pong = function.resolve("pong")?;
    while let Err(Error::Unavailable) = function.call(pong, Buffer::empty()).wait() {
        std::thread::sleep(Duration::from_millis(10));
    }
    measure(|number| {
        let mut payload = function.buffer_with(&number.to_le_bytes())?;
        payload.set_len(size)?;
        number_in(&function.call(pong, payload).wait()?)
    })
}

//! Counts the words of a text: `split` cuts it into pieces and fans them out to `count`.

use offpath_function::{Buffer, Error, Function, Request, Result, Target, http, join};

const PIECES: usize = 4;

/// Cuts at white space, so that no word is counted twice.
fn pieces(mut text: &[u8]) -> [&[u8]; PIECES] {
    std::array::from_fn(|done| {
        let least = text.len() / (PIECES - done);
        let word = text[least..].iter().take_while(|byte| !byte.is_ascii_whitespace()).count();
        text.split_off(..least + word).expect("the cut is inside the text")
    })
}

async fn split(function: &Function, count: Target, request: Request) -> Result<Buffer> {
    let text = http::Request::parse(&request.payload).ok_or(Error::Failed)?.body;
    let mut calls = Vec::new();
    for piece in pieces(text) {
        calls.push(function.call(count, function.buffer_with(piece)?));
    }
    let mut total = 0;
    for reply in join(calls).await {
        total += u32::from_le_bytes(*reply?.first_chunk().ok_or(Error::Failed)?);
    }
    let body = function.buffer_with(format!("{total}\n").as_bytes())?;
    http::respond(body, 200, &[("Content-Type", "text/plain")])
}

async fn count(Request { mut payload, .. }: Request) -> Result<Buffer> {
    let words = payload.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).count();
    payload.clear();
    payload.append(&(words as u32).to_le_bytes())?;
    Ok(payload)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let function = Function::attach()?;
    let counter = function.resolve("count")?;
    let stopped = match function.name() {
        "count" => function.serve(count),
        _ => function.serve(async |request| split(&function, counter, request).await),
    };
    Err(stopped.to_string().into())
}

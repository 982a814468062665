//! POST returns the body, and GET the query string.

use offpath_function::{Error, Function, Request, http};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let function = Function::attach()?;
    let stopped = function.serve(async |Request { mut payload, .. }| {
        let request = http::Request::parse(&payload).ok_or(Error::Failed)?;
        if request.method == "GET" {
            let query = function.buffer_with(request.query().as_bytes())?;
            return http::respond(query, 200, &[("Content-Type", "text/plain")]);
        }
        // The body is at the start of the buffer, which is where a response has it too.
        payload.set_len(request.body.len())?;
        http::respond(payload, 200, &[])
    });
    Err(stopped.to_string().into())
}

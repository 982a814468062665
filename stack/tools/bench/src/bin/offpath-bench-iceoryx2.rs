//! The round trip on iceoryx2: polled publish-subscribe in each direction, with one publisher, one
//! subscriber and no history. Takes `ping|pong SIZE NAME`, for a SIZE of 64.
#![forbid(unsafe_code)]

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use iceoryx2::prelude::*;
use offpath_bench::{Role, measure, start};

/// With a fixed type, which is iceoryx2's fastest kind of payload. The first word is the counter.
type Payload = [u64; 8];
const STOP: u64 = u64::MAX;

fn main() -> Result<()> {
    let (role, size) = start()?;
    ensure!(size == size_of::<Payload>(), "the size must be {}", size_of::<Payload>());
    let name = env::args().nth(3).context("give the pair a name")?;
    run(role, &name)?;
    // iceoryx2 leaves one segment behind for each prefix.
    for entry in fs::read_dir("/dev/shm")?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&format!("{name}_")) {
            let _ = fs::remove_file(entry.path());
        }
    }
    println!("done");
    Ok(())
}

fn run(role: Role, name: &str) -> Result<()> {
    set_log_level(LogLevel::Error);
    // Its own folder and prefix keep it apart from any other iceoryx2 on the machine.
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(env::current_dir()?.as_os_str().as_encoded_bytes())?);
    config.global.prefix = FileName::new(format!("{name}_").as_bytes())?;
    let node = NodeBuilder::new().config(&config).create::<ipc::Service>()?;
    let open = |direction: &str| -> Result<_> {
        let service = node.service_builder(&direction.try_into()?);
        let service = service.publish_subscribe::<Payload>().max_publishers(1).max_subscribers(1);
        Ok(service
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .enable_safe_overflow(true)
            .open_or_create()?)
    };
    let (out, back) = match role {
        Role::Ping => (open("there")?, open("back")?),
        Role::Pong => (open("back")?, open("there")?),
    };
    let subscriber = back.subscriber_builder().create()?;
    let publisher = out.publisher_builder().create()?;
    let send = |number| -> Result<usize> {
        Ok(publisher.loan_uninit()?.write_payload([number, 0, 0, 0, 0, 0, 0, 0]).send()?)
    };
    let receive = || -> Result<u64> {
        loop {
            if let Some(sample) = subscriber.receive()? {
                return Ok(sample[0]);
            }
        }
    };
    match role {
        Role::Pong => {
            while let Some(number) = Some(receive()?).filter(|number| *number != STOP) {
                send(number + 1)?;
            }
        }
        Role::Ping => {
            // Until the other side has subscribed, a send reaches nobody.
            while send(0)? == 0 {}
            receive()?;
            measure(|number| send(number).and_then(|_| receive()))?;
            // A message is lost if its publisher goes first.
            while send(STOP)? > 0 {}
        }
    }
    Ok(())
}

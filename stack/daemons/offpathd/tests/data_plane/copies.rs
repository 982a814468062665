//! That a `soft` crossing makes exactly one copy is shown in the fabric's own tests.

use crate::cluster::{Cluster, ask};

/// The inode and offset of the file under `bytes`, from the kernel's own map of this process.
fn location(bytes: &[u8]) -> String {
    let address = bytes.as_ptr() as u64;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let find = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let (start, end) = fields[0].split_once('-').map(|(a, b)| (hex(a), hex(b)))?;
        let is_here = (start..end).contains(&address) && line.contains("offpath-pool");
        is_here.then(|| format!("{} {}", fields[4], hex(fields[2]) + address - start))
    };
    maps.lines().find_map(find).expect("the payload is in no pool")
}

#[test]
fn within_a_pool_both_ends_see_the_same_inode_and_offset() {
    for network in [
        "",
        "network.local_calls = 'engine'",
        "network = { channel = 'socket', local_calls = 'engine' }",
    ] {
        let settings = format!("{network}\ntenants = {{ own = {{}}, other.allow = ['own'] }}");
        let cluster =
            Cluster::start(&settings, &["client own a", "near own a", "far own b", "next other a"]);
        for name in ["near", "far", "next"] {
            cluster.serve(name, async |_, mut request| {
                let seen = location(&request.payload);
                request.payload.clear();
                request.payload.append(seen.as_bytes()).map(|()| request.payload)
            });
        }
        let client = cluster.attach("client");
        let payload = client.buffer_with(&[1; 4096]).unwrap();
        let sent = location(&payload);
        let reply = client.call(client.resolve("near").unwrap(), payload).wait().unwrap();
        assert_eq!(str::from_utf8(&reply), Ok(&*sent));
        assert_eq!(location(&reply), sent);

        let inode = |location: &str| location.split(' ').next().unwrap().to_owned();
        for elsewhere in ["far", "next"] {
            let seen = String::from_utf8(ask(&client, elsewhere, b"").unwrap()).unwrap();
            assert_ne!(inode(&seen), inode(&sent));
        }
    }
}

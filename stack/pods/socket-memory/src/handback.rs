//! Returning a connection to the kernel, which either end or the broker may begin at any time.
//!
//! Only the writer's socket can put bytes into the reader's. So whoever has that socket takes the
//! unread bytes out of shared memory in the reader's place, and sends them.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use offpath_os::tcp::Counters;
use rustix::io::{Errno, Result};
use rustix::net::{SendFlags, send};

use crate::{Endpoint, lock};

/// On the stack, which may be a signal handler's.
const PIECE: usize = 4096;

impl Endpoint {
    #[inline]
    pub fn is_returning(&self) -> bool {
        self.signs().returning.is_raised() || self.peer_signs().returning.is_raised()
    }

    /// Whether output must go from shared memory to the kernel before any more is written.
    #[inline]
    pub fn must_move(&self) -> bool {
        self.is_returning() && !self.signs().sealed.is_raised() && self.unread_by_peer() > 0
    }

    /// A writer on another kernel cannot take the reader's lock. There a reader raises `returning`
    /// under that lock, and from then on leaves shared memory to the writer.
    pub fn may_move(&self) -> bool {
        self.is_on_one_kernel() || self.peer_signs().returning.is_raised()
    }

    #[inline]
    pub fn may_read(&self) -> bool {
        self.is_on_one_kernel() || !self.signs().returning.is_raised() || self.is_input_final()
    }

    /// Whether nobody will move what is left of its input.
    pub fn is_input_final(&self) -> bool {
        self.peer_signs().sealed.is_raised() || self.end().hung_up.is_raised()
    }

    /// Whether the kernel has taken output that did not pass through the library.
    pub fn has_stray_output(&self, kernel: &Counters) -> bool {
        let signs = self.signs();
        signs.switched.is_raised() && kernel.written != signs.kernel_sent.load(Relaxed)
    }

    /// Call it with the write lock. `EAGAIN` if some is left that must move before any more output.
    pub fn move_to_kernel(&self, socket: BorrowedFd, ring_writers: impl Fn()) -> Result<()> {
        if !self.must_move() {
            return Ok(());
        }
        if Counters::of(socket).is_none_or(|kernel| self.has_stray_output(&kernel)) {
            self.signs().sealed.raise();
            return Ok(());
        }
        if !self.may_move() {
            return Err(Errno::AGAIN);
        }
        let reader = self.other();
        let _held =
            self.is_on_one_kernel().then(|| lock::borrow(&reader.end().read_lock)).transpose()?;
        let mut piece = [MaybeUninit::uninit(); PIECE];
        while let count @ 1.. = reader.peek(0, &mut piece) {
            #[allow(unsafe_code)]
            // SAFETY: `peek` has filled that many.
            let bytes = unsafe { piece[..count].assume_init_ref() };
            let sent = send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
            self.signs().kernel_sent.fetch_add(sent as u64, Release);
            reader.consume(sent, &ring_writers);
        }
        Ok(())
    }

    /// Whether shared memory has nothing more for this end, now or later, and needs nothing of it.
    pub fn is_drained(&self) -> bool {
        // A writer that takes its lock after this has seen the flag.
        let is_idle = |lock: &std::sync::atomic::AtomicU32| lock.load(SeqCst) == 0;
        self.signs().returning.is_raised()
            && is_idle(&self.end().write_lock)
            && (is_idle(&self.peer().end.write_lock) || self.is_input_final())
            && self.unread() == 0
            && !self.must_move()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::sync::Arc;

    use super::*;
    use crate::{Layout, Region, Role};

    /// The client has written `text` to shared memory.
    fn connection(sides: u32, text: &[u8]) -> ([Endpoint; 2], [TcpStream; 2]) {
        let layout =
            Layout { slots: 1, record: 512, arena: 2, quota: 1, sides, is_mirrored: false };
        let memory = offpath_os::shm::create("test", layout.size()).unwrap();
        let region = Arc::new(Region::map(memory, layout).unwrap());
        let lease = region.open(0);
        let ends = Role::BOTH.map(|role| Endpoint::new(region.clone(), lease, role, 0).unwrap());
        ends[0].signs().switched.raise();
        assert_eq!(ends[0].write([text], || ()), text.len());
        ends[0].signs().returning.raise();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (ends, [client, listener.accept().unwrap().0])
    }

    #[test]
    fn more_than_the_kernel_holds_moves_in_order_as_the_reader_makes_room() {
        let text = Vec::from_iter((0..3_000_000u32).flat_map(u32::to_le_bytes));
        let ([client, server], [writer, mut reader]) = connection(1, &text);
        let (mut arrived, mut piece) = (Vec::<u8>::new(), vec![0; 1 << 20]);
        assert_eq!(client.move_to_kernel(writer.as_fd(), || ()), Err(Errno::AGAIN));
        while arrived.len() < text.len() {
            let count = reader.read(&mut piece).unwrap();
            arrived.extend(&piece[..count]);
            let _ = client.move_to_kernel(writer.as_fd(), || ());
        }
        assert!(arrived == text && server.unread() == 0 && client.is_drained());
    }

    #[test]
    fn nothing_moves_behind_bytes_that_were_written_later() {
        let ([client, server], [mut writer, _reader]) = connection(1, b"first");
        writer.write_all(b"second").unwrap();
        assert_eq!(client.move_to_kernel(writer.as_fd(), || ()), Ok(()));
        assert!(server.unread() == 5 && server.is_input_final());
    }

    #[test]
    fn between_kernels_the_reader_first_stands_back() {
        let ([client, server], [writer, _reader]) = connection(2, b"text");
        assert_eq!(client.move_to_kernel(writer.as_fd(), || ()), Err(Errno::AGAIN));
        assert!(server.may_read() && server.signs().returning.raise() && !server.may_read());
        assert_eq!((client.move_to_kernel(writer.as_fd(), || ()), server.unread()), (Ok(()), 0));
    }
}

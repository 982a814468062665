//! Divides a tenant's room among its routes, so that a slow one leaves some for the others.
//!
//! A route may hold a multiple of what is still free, as a port of a shared-buffer switch may
//! (Choudhury and Hahne, 1998). Alone it gets most of the room, and no few of them get all.

/// So the first slow route takes seven eighths.
const GREED: u32 = 7;

#[derive(Clone, Default)]
pub(crate) struct Shares {
    /// By route.
    held: Vec<u32>,
    total: u32,
}

impl Shares {
    /// Takes one of `room` places for `route`, if it may.
    #[inline]
    pub fn take(&mut self, route: usize, room: u32) -> bool {
        if route >= self.held.len() {
            self.held.resize(route + 1, 0);
        }
        let may = self.held[route] < GREED * room.saturating_sub(self.total);
        self.held[route] += u32::from(may);
        self.total += u32::from(may);
        may
    }

    #[inline]
    pub fn give_back(&mut self, route: usize) {
        self.held[route] -= 1;
        self.total -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_that_never_answer_leave_room_for_the_next() {
        let mut shares = Shares::default();
        let mut fill = |route| (0..1000).filter(|_| shares.take(route, 256)).count();
        assert_eq!([fill(0), fill(1), fill(2), fill(3)], [224, 28, 4, 0]);
        shares.give_back(0);
        assert!(!shares.take(0, 256));
        assert!(shares.take(3, 256));
    }
}

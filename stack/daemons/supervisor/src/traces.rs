//! Gathers the points of traced calls from this machine's daemons.

use std::time::{Duration, Instant};

use offpath_control::control_socket::Directive;
use serde_json::{Value, json};

use crate::Supervisor;

const TIME_LIMIT: Duration = Duration::from_secs(1);

impl Supervisor<'_> {
    /// With the functions' names, by the ids that the points have.
    pub(crate) fn traces(&mut self) -> Value {
        self.serial += 1;
        let (serial, limit) = (self.serial, Instant::now() + TIME_LIMIT);
        self.processes.iter().for_each(|it| _ = it.directive(&Directive::Trace(serial), &[]));
        let points = self.processes.iter_mut().filter_map(|it| it.await_points(serial, limit));
        let functions = self.plan.functions.iter().map(|it| &it.name);
        json!({"points": Vec::from_iter(points.flatten()), "functions": Vec::from_iter(functions)})
    }
}

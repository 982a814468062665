//! The annotations, labels and condition that HeteroK8s reads and writes.

/// The user's annotation: the containers that go to the DPU, separated by commas.
pub const DPU_CONTAINERS: &str = "heteropod.offpath/dpu-containers";
/// The user's annotation for hetero-netns, which both halves get.
pub const INTERCEPT: &str = "heteropod.offpath/intercept";

/// Annotations by which hetero-netns joins two pods. Whoever could set them could join any pod.
pub const PAIR: &str = "heteropod.offpath/pair";
pub const SIDE: &str = "heteropod.offpath/side";
/// The annotation that keeps what the webhook took out of the host half.
pub const OFFLOAD: &str = "heteropod.offpath/offload";
/// The annotation that says why a pod runs whole on a host after all.
pub const FALLBACK: &str = "heteropod.offpath/fallback";
/// The annotation that lists the other half's init containers which no longer hold this half up.
pub const PASSED: &str = "heteropod.offpath/passed";
/// With a number, the annotations through which a DPU half's volumes describe the host half.
pub const FIELD: &str = "heteropod.offpath/field-";
pub const RESERVED: [&str; 4] = [PAIR, SIDE, OFFLOAD, FALLBACK];

/// A label with the value of [`SIDE`], as a watch cannot select by annotation.
pub const HALF: &str = "heteropod.offpath/half";
/// The host half's readiness gate.
pub const GATE: &str = "heteropod.offpath/dpu-ready";
/// The gate's reason once the pod is to be replaced by a whole one. Its message is the cause.
pub const FALLING_BACK: &str = "FallingBack";
/// Labels a pod from which others of the same images can be forked.
pub const TEMPLATE: &str = "heteropod.offpath/template";
/// A pod whose label of this name is `false` is placed as if there were no extender.
pub const EXTENDER: &str = "heteropod.offpath/extender";

/// The label, and the taint, of a node that is a DPU.
pub const DPU: &str = "offpath/dpu";
/// Ends a DPU's name, after its host's.
pub const DPU_SUFFIX: &str = "-dpu";

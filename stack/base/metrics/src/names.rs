//! The catalogue. Dashboards depend on these names, so none ever changes.

use serde::{Deserialize, Serialize};

macro_rules! metrics {
    ($($metric:ident: $kind:ident $name:literal, $help:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Metric {
            $(#[doc = $help] $metric,)*
        }

        impl Metric {
            /// Its name, type and help.
            pub(crate) fn describe(self) -> [&'static str; 3] {
                match self {
                    $(Self::$metric => [concat!("offpath_", $name), stringify!($kind), $help],)*
                }
            }
        }
    };
}

metrics! {
    HttpRequests: counter "http_requests_total", "Responses of the gateway, by route and status.";
    HttpDuration: histogram "http_request_duration_seconds",
        "From the end of a request to its function's answer.";
    HttpConnections: gauge "http_connections", "Open client connections.";
    HttpRefusals: counter "http_refusals_total",
        "Requests that a route's tokens or rate limit have kept out, by reason.";
    TlsFailures: counter "tls_failures_total", "Connections that have ended in an error of TLS.";
    GatewayWorkers: gauge "gateway_workers", "The gateway's worker processes, by state.";
    GatewayUseful: counter "gateway_useful_seconds_total",
        "CPU time that a gateway worker has spent on passes that found work.";
    GatewayHandovers: counter "gateway_handovers_total",
        "Connections that a gateway worker has passed to another.";
    GatewayReloads: counter "gateway_reloads_total", "Reloads of the manifest, by outcome.";
    CallDuration: histogram "call_duration_seconds", "Calls that have ended, as callers see them.";
    CallErrors: counter "call_errors_total", "Those that ended in an error.";
    OpenRequests: gauge "function_open_requests",
        "Requests that the engine has delivered to a function and that await its answer.";
    HeldRequests: gauge "function_held_requests", "Requests that wait for a replica to start.";
    Replicas: gauge "function_replicas", "Replicas of an elastic function, by state.";
    ReplicasWanted: gauge "function_wanted_replicas", "Replicas that its load calls for.";
    Starts: counter "function_starts_total", "Replicas that have been started, by start mode.";
    StartDuration: histogram "function_start_duration_seconds",
        "From the decision to start a replica until it takes requests.";
    Retirements: counter "function_retirements_total", "Replicas that have been drained and ended.";
    SentBytes: counter "fabric_sent_bytes_total", "Payload bytes given to the fabric.";
    SentMessages: counter "fabric_sent_messages_total", "Payloads given to the fabric.";
    Queued: gauge "fabric_queued_messages", "Payloads that await a credit, or their turn.";
    Credits: gauge "fabric_credits", "Payloads that the tenant's pool on the peer can still take.";
    LinkUp: gauge "fabric_link_up", "Whether the link to the peer is connected.";
    Disconnects: counter "fabric_disconnects_total", "Times that the link to the peer has broken.";
    QueuePairs: gauge "fabric_queue_pairs", "RDMA queue pairs: connected, and carrying payloads.";
    PoolBuffers: gauge "pool_buffers", "Buffers in a pool.";
    PoolTaken: gauge "pool_taken_buffers", "Buffers that are not free.";
    PoolPosted: gauge "pool_posted_buffers", "Those among them that are posted for receive.";
    TenantWeight: gauge "tenant_weight", "A tenant's share of each link.";
    ProcessUp: gauge "process_up", "Whether a process is running.";
    Restarts: counter "process_restarts_total", "Times that a process has been restarted.";
    ProcessCpu: counter "process_cpu_seconds_total", "CPU time of a process, waiting included.";
    Busy: counter "busy_seconds_total", "Time that a loop has spent on passes that found work.";
    NetnsLinkUp: gauge "netns_link_up", "Whether hetero-netns is linked to the other side's daemon.";
    NetnsDisconnects: counter "netns_disconnects_total", "Times that this link has broken.";
    NetnsPairs: gauge "netns_pairs", "Halves of split network namespaces, by state.";
    NetnsPorts: gauge "netns_ports", "Bound ports of a pair, by the side that holds them.";
    NetnsConflicts: counter "netns_port_conflicts_total", "Ports that both halves have bound.";
    NetnsFailures: counter "netns_failures_total", "Attempts to change a half that have failed.";
    SocketConnections: gauge "socket_connections", "Connections that hetero-socket carries.";
    SocketBytes: counter "socket_written_bytes_total", "Bytes written to a pod's shared memory.";
    SocketMemory: gauge "socket_memory_bytes", "A pod's shared memory that is in use.";
    SocketLent: gauge "socket_lent_bytes", "The part of the arena that connections hold.";
    SocketOverflows: counter "socket_overflows_total", "Ends that stayed plain for want of a slot.";
    SocketLinkUp: gauge "socket_link_up", "Whether the broker is linked to the other side's.";
    LambdaRequests: counter "lambda_requests_total", "Requests to a lambda, by outcome.";
    LambdaTime: counter "lambda_seconds_total", "Time of the core that a lambda has been charged.";
    LambdaCycles: counter "lambda_cycles_total", "Cycles that a lambda has run, as its limit counts.";
    LambdaOpen: gauge "lambda_open_requests", "Requests that await their turn, or a service.";
    LambdaPackets: counter "lambda_packets_total", "Frames at the lambda runtime's port, by fate.";
    LambdaSwaps: counter "lambda_swaps_total", "Times that the set of lambdas has been replaced.";
}

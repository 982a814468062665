// Shares UNITS processing units among QUEUES queues, with the interface of the Rust `Scheduler`.
//
// In one cycle there may be one arrival, one pick, one finish and one change of weight. A pick sees
// the state before the other three. Ports are packed vectors, which is all that Yosys 0.23 takes.
module scheduler #(
    // 0 is round robin, 1 weighted round robin and 2 WLBVT.
    parameter  int POLICY = 2,
    // At least 2.
    parameter  int QUEUES = 8,
    parameter  int UNITS  = 32,
    localparam int INDEX  = $clog2(QUEUES)
) (
    input logic clk,
    input logic reset,

    input logic             arrive,
    input logic [INDEX-1:0] arrive_queue,

    // Raise `pick` only while a unit is free. The answer comes in the same cycle.
    input  logic             pick,
    output logic             picked,
    output logic [INDEX-1:0] picked_queue,

    // Not every policy needs these.
    /* verilator lint_off UNUSEDSIGNAL */
    input logic             finish,
    input logic [INDEX-1:0] finish_queue,

    // Weights are 1 after a reset, and must not be 0.
    input logic             set_weight,
    input logic [INDEX-1:0] weight_queue,
    input logic [     15:0] weight
    /* verilator lint_on UNUSEDSIGNAL */
);
  logic [QUEUES-1:0] waiting;

  for (genvar q = 0; q < QUEUES; q++) begin : queues
    backlog backlog (
        .clk,
        .reset,
        .push(arrive && arrive_queue == INDEX'(q)),
        .pop(picked && picked_queue == INDEX'(q)),
        .waiting(waiting[q])
    );
  end

  if (POLICY == 0) begin : plain
    rr #(.QUEUES(QUEUES)) arbiter (.*);
  end else begin : weighted
    logic [16*QUEUES-1:0] weights;

    for (genvar q = 0; q < QUEUES; q++) begin : registers
      always_ff @(posedge clk) begin
        if (reset) weights[16*q+:16] <= 1;
        else if (set_weight && weight_queue == INDEX'(q)) weights[16*q+:16] <= weight;
      end
    end

    if (POLICY == 1) begin : by_jobs
      wrr #(.QUEUES(QUEUES)) arbiter (.*);
    end else begin : by_time
      wlbvt #(.QUEUES(QUEUES), .UNITS(UNITS)) arbiter (.*);
    end
  end
endmodule

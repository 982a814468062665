// Round robin, as `Rr` in src/wrr.rs.
module rr #(
    parameter  int QUEUES = 8,
    localparam int INDEX  = $clog2(QUEUES)
) (
    input  logic              clk,
    input  logic              reset,
    input  logic [QUEUES-1:0] waiting,
    input  logic              pick,
    output logic              picked,
    output logic [ INDEX-1:0] picked_queue
);
  logic [INDEX-1:0] turn;

  next_queue #(.QUEUES(QUEUES)) search (.waiting, .turn, .next(picked_queue));

  assign picked = pick && waiting != 0;

  always_ff @(posedge clk) begin
    if (reset) turn <= INDEX'(QUEUES - 1);
    else if (picked) turn <= picked_queue;
  end
endmodule

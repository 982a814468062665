// Weighted round robin, as `Wrr` in src/wrr.rs.
module wrr #(
    parameter  int QUEUES = 8,
    localparam int INDEX  = $clog2(QUEUES)
) (
    input  logic                 clk,
    input  logic                 reset,
    input  logic [   QUEUES-1:0] waiting,
    input  logic [16*QUEUES-1:0] weights,
    input  logic                 pick,
    output logic                 picked,
    output logic [    INDEX-1:0] picked_queue
);
  logic [INDEX-1:0] turn, next;
  logic [15:0] credit;
  logic stays;

  next_queue #(.QUEUES(QUEUES)) search (.waiting, .turn, .next);

  assign stays = credit != 0 && waiting[turn];
  assign picked = pick && waiting != 0;
  assign picked_queue = stays ? turn : next;

  always_ff @(posedge clk) begin
    if (reset) begin
      turn   <= INDEX'(QUEUES - 1);
      credit <= 0;
    end else if (picked) begin
      turn   <= picked_queue;
      credit <= (stays ? credit : weights[{next, 4'b0}+:16]) - 1;
    end
  end
endmodule

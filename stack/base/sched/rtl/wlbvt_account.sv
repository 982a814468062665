// What WLBVT keeps for one queue. The counters are 64 bits wide, as in the paper.
module wlbvt_account #(
    parameter int UNITS = 32,
    parameter int RANK  = 30,
    parameter int SUM   = 19
) (
    input  logic            clk,
    input  logic            reset,
    input  logic            waiting,
    input  logic [    15:0] weight,
    input  logic [ SUM-1:0] waiting_weight,
    input  logic            start,
    input  logic            finish,
    input  logic            ranked,
    input  logic [RANK-1:0] new_rank,
    output logic            eligible,
    output logic [RANK-1:0] rank,
    output logic [    63:0] held,
    output logic [    63:0] active
);
  localparam int COUNT = $clog2(UNITS + 1);
  localparam int PRODUCT = COUNT + SUM;

  logic [COUNT-1:0] running;

  // running < ceil(UNITS * weight / waiting_weight), without the division.
  assign eligible = waiting
      && PRODUCT'(running) * PRODUCT'(waiting_weight) < PRODUCT'(UNITS) * PRODUCT'(weight);

  always_ff @(posedge clk) begin
    if (reset) begin
      running <= 0;
      rank <= 0;
      held <= 0;
      active <= 0;
    end else begin
      running <= running + COUNT'(start) - COUNT'(finish);
      held <= held + 64'(running);
      if (waiting || running != 0) active <= active + 1;
      if (ranked) rank <= new_rank;
    end
  end
endmodule

// rank = held / (active * weight), in fixed point with WHOLE bits before the point.
// It takes a queue in every cycle, and answers RANK + 2 cycles later.
module wlbvt_divider #(
    parameter int INDEX = 3,
    parameter int WHOLE = 6,
    parameter int RANK  = 30
) (
    input  logic             clk,
    input  logic             reset,
    input  logic [INDEX-1:0] queue,
    input  logic [     63:0] held,
    input  logic [     63:0] active,
    input  logic [     15:0] weight,
    output logic             ranked,
    output logic [INDEX-1:0] ranked_queue,
    output logic [ RANK-1:0] rank
);
  localparam int DIVISOR = 64 + 16;
  localparam int DEPTH = RANK + 2;

  logic [DEPTH-1:0] valid;
  logic [INDEX*DEPTH-1:0] queues;
  logic [63:0] taken_held, taken_active, dividend;
  logic [15:0] taken_weight;
  logic [DIVISOR-1:0] product;

  always_ff @(posedge clk) begin
    valid <= reset ? 0 : {valid[DEPTH-2:0], 1'b1};
    queues <= {queues[INDEX*(DEPTH-1)-1:0], queue};
    taken_held <= held;
    taken_active <= {active[63:1], active[0] || active == 0};
    taken_weight <= weight;
    dividend <= taken_held;
    product <= DIVISOR'(taken_active) * DIVISOR'(taken_weight);
  end

  for (genvar s = 0; s <= RANK; s++) begin : stages
    // Only the quotient is wanted from the last stage.
    /* verilator lint_off UNUSEDSIGNAL */
    logic [DIVISOR-1:0] divisor, remainder;
    /* verilator lint_on UNUSEDSIGNAL */
    logic [RANK-1:0] bits;

    if (s == 0) begin : first
      assign divisor = product;
      assign remainder = DIVISOR'(dividend[63:WHOLE]);
      assign bits = {dividend[WHOLE-1:0], {RANK - WHOLE{1'b0}}};
    end else begin : later
      wlbvt_step #(.WIDTH(DIVISOR), .BITS(RANK)) step (
          .clk(clk),
          .divisor_in(stages[s-1].divisor),
          .remainder_in(stages[s-1].remainder),
          .bits_in(stages[s-1].bits),
          .divisor(divisor),
          .remainder(remainder),
          .bits(bits)
      );
    end
  end

  assign ranked = valid[DEPTH-1];
  assign ranked_queue = queues[INDEX*(DEPTH-1)+:INDEX];
  assign rank = stages[RANK].bits;
endmodule

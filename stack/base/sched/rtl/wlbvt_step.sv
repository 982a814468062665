// One step of long division: a bit of the dividend leaves `bits`, and one of the quotient enters.
module wlbvt_step #(
    parameter int WIDTH = 80,
    parameter int BITS  = 30
) (
    input  logic             clk,
    input  logic [WIDTH-1:0] divisor_in,
    input  logic [WIDTH-1:0] remainder_in,
    input  logic [ BITS-1:0] bits_in,
    output logic [WIDTH-1:0] divisor,
    output logic [WIDTH-1:0] remainder,
    output logic [ BITS-1:0] bits
);
  logic [WIDTH:0] shifted, difference;

  assign shifted = {remainder_in, bits_in[BITS-1]};
  assign difference = shifted - {1'b0, divisor_in};

  always_ff @(posedge clk) begin
    divisor <= divisor_in;
    remainder <= difference[WIDTH] ? shifted[WIDTH-1:0] : difference[WIDTH-1:0];
    bits <= {bits_in[BITS-2:0], !difference[WIDTH]};
  end
endmodule

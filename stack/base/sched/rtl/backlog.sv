// Counts one queue's descriptors. The descriptors themselves are in memory, and not counted as gates.
module backlog (
    input  logic clk,
    input  logic reset,
    input  logic push,
    input  logic pop,
    output logic waiting
);
  // A packet buffer of 4 MiB holds 2^16 packets of 64 bytes.
  localparam int WIDTH = 17;

  logic [WIDTH-1:0] count;

  assign waiting = count != 0;

  always_ff @(posedge clk) begin
    if (reset) count <= 0;
    else if (push != pop) count <= count + {{WIDTH - 1{pop}}, 1'b1};
  end
endmodule

// The first waiting queue after `turn`, going round.
module next_queue #(
    parameter  int QUEUES = 8,
    localparam int INDEX  = $clog2(QUEUES)
) (
    input  logic [QUEUES-1:0] waiting,
    input  logic [ INDEX-1:0] turn,
    output logic [ INDEX-1:0] next
);
  logic [QUEUES-1:0] later, candidates;

  assign later = waiting & ({{QUEUES - 1{1'b1}}, 1'b0} << turn);
  assign candidates = later != 0 ? later : waiting;

  always_comb begin
    next = 0;
    for (int q = QUEUES - 1; q >= 0; q--) if (candidates[q]) next = INDEX'(q);
  end
endmodule

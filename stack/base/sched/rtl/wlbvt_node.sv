// Joins two halves of WLBVT's queues: the better candidate, the summed weight, the visited usage.
module wlbvt_node #(
    parameter int INDEX = 3,
    parameter int RANK  = 30,
    parameter int SUM   = 19,
    parameter int USAGE = 144
) (
    input  logic             left_eligible, right_eligible,
    input  logic [INDEX-1:0] left_queue, right_queue,
    input  logic [ RANK-1:0] left_rank, right_rank,
    input  logic [  SUM-1:0] left_weight, right_weight,
    input  logic [USAGE-1:0] left_usage, right_usage,
    input  logic             visit_right,
    output logic             eligible,
    output logic [INDEX-1:0] queue,
    output logic [ RANK-1:0] rank,
    output logic [  SUM-1:0] weight,
    output logic [USAGE-1:0] usage
);
  logic right_wins;

  assign right_wins = right_eligible && (!left_eligible || right_rank < left_rank);
  assign eligible = left_eligible || right_eligible;
  assign queue = right_wins ? right_queue : left_queue;
  assign rank = right_wins ? right_rank : left_rank;
  assign weight = left_weight + right_weight;
  assign usage = visit_right ? right_usage : left_usage;
endmodule

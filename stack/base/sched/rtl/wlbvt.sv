// Weight-limited borrowed virtual time, as `Wlbvt::with_shared_divider` in src/wlbvt.rs.
//
// Every queue counts its own use in every cycle. One pipelined divider visits the queues in turn
// and stores their ranks, and a tournament finds the lowest rank among the queues below their caps.
module wlbvt #(
    parameter  int QUEUES = 8,
    parameter  int UNITS  = 32,
    localparam int INDEX  = $clog2(QUEUES)
) (
    input  logic                 clk,
    input  logic                 reset,
    input  logic [   QUEUES-1:0] waiting,
    input  logic [16*QUEUES-1:0] weights,
    input  logic                 finish,
    input  logic [    INDEX-1:0] finish_queue,
    input  logic                 pick,
    output logic                 picked,
    output logic [    INDEX-1:0] picked_queue
);
  localparam int WHOLE = $clog2(UNITS + 1);
  localparam int RANK = WHOLE + 24;
  localparam int SUM = 16 + INDEX;
  localparam int USAGE = 64 + 64 + 16;
  localparam int LEAVES = 2 ** INDEX;

  logic [INDEX-1:0] visited, ranked_queue;
  logic [RANK-1:0] new_rank;
  logic [SUM-1:0] all_waiting_weight;
  logic ranked;

  // A binary tree, in which node n has the children 2n and 2n + 1 and the leaves are the queues.
  for (genvar n = 2 * LEAVES - 1; n >= 1; n--) begin : nodes
    logic eligible;
    logic [INDEX-1:0] queue;
    // Nobody needs the winner's rank.
    /* verilator lint_off UNUSEDSIGNAL */
    logic [RANK-1:0] rank;
    /* verilator lint_on UNUSEDSIGNAL */
    logic [SUM-1:0] waiting_weight;
    // Of the visited queue, if it is below this node.
    logic [USAGE-1:0] usage;

    if (n < LEAVES) begin : inner
      wlbvt_node #(.INDEX(INDEX), .RANK(RANK), .SUM(SUM), .USAGE(USAGE)) node (
          .left_eligible(nodes[2*n].eligible),
          .left_queue(nodes[2*n].queue),
          .left_rank(nodes[2*n].rank),
          .left_weight(nodes[2*n].waiting_weight),
          .left_usage(nodes[2*n].usage),
          .right_eligible(nodes[2*n+1].eligible),
          .right_queue(nodes[2*n+1].queue),
          .right_rank(nodes[2*n+1].rank),
          .right_weight(nodes[2*n+1].waiting_weight),
          .right_usage(nodes[2*n+1].usage),
          .visit_right(visited[INDEX-$clog2(n+1)]),
          .eligible(eligible),
          .queue(queue),
          .rank(rank),
          .weight(waiting_weight),
          .usage(usage)
      );
    end else if (n - LEAVES < QUEUES) begin : leaf
      localparam int Q = n - LEAVES;

      assign queue = INDEX'(Q);
      assign waiting_weight = waiting[Q] ? SUM'(weights[16*Q+:16]) : 0;
      assign usage[15:0] = weights[16*Q+:16];

      wlbvt_account #(.UNITS(UNITS), .RANK(RANK), .SUM(SUM)) account (
          .clk(clk),
          .reset(reset),
          .waiting(waiting[Q]),
          .weight(weights[16*Q+:16]),
          .waiting_weight(all_waiting_weight),
          .start(picked && picked_queue == queue),
          .finish(finish && finish_queue == queue),
          .ranked(ranked && ranked_queue == queue),
          .new_rank(new_rank),
          .eligible(eligible),
          .rank(rank),
          .held(usage[143:80]),
          .active(usage[79:16])
      );
    end else begin : padding
      assign {eligible, queue, rank, waiting_weight, usage} = 0;
    end
  end

  assign all_waiting_weight = nodes[1].waiting_weight;
  assign picked = pick && nodes[1].eligible;
  assign picked_queue = nodes[1].queue;

  always_ff @(posedge clk) begin
    if (reset) visited <= INDEX'(QUEUES - 1);
    else visited <= visited == INDEX'(QUEUES - 1) ? 0 : visited + 1;
  end

  wlbvt_divider #(.INDEX(INDEX), .WHOLE(WHOLE), .RANK(RANK)) divider (
      .clk,
      .reset,
      .queue(visited),
      .held(nodes[1].usage[143:80]),
      .active(nodes[1].usage[79:16]),
      .weight(nodes[1].usage[15:0]),
      .ranked,
      .ranked_queue,
      .rank(new_rank)
  );
endmodule

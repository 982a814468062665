// Feeds the file +trace=, a line a cycle, to the scheduler +policy=, and prints each cycle's pick.
module replay #(
    parameter int QUEUES = 8,
    parameter int UNITS  = 32
);
  localparam int INDEX = $clog2(QUEUES);

  logic clk = 0, reset = 1;
  logic arrive = 0, pick = 0, finish = 0, set_weight = 0;
  logic [INDEX-1:0] arrive_queue, finish_queue, weight_queue;
  logic [15:0] weight;
  logic [2:0] picked;
  logic [INDEX-1:0] picked_queue[3];

  for (genvar p = 0; p < 3; p++) begin : policies
    scheduler #(.POLICY(p), .QUEUES(QUEUES), .UNITS(UNITS)) it (
        .picked(picked[p]),
        .picked_queue(picked_queue[p]),
        .*
    );
  end

  initial begin
    string path;
    logic [1:0] policy;
    int file, picks, arrives, finishes, weighs;
    logic [15:0] weighs_as;

    if (!$value$plusargs("trace=%s", path) || !$value$plusargs("policy=%d", policy)) $fatal;
    file = $fopen(path, "r");
    #1 clk = 1;
    #1 clk = 0;
    reset = 0;
    while ($fscanf(file, "%d %d %d %d %d", picks, arrives, finishes, weighs, weighs_as) == 5) begin
      pick = picks != 0;
      {arrive, arrive_queue} = {arrives >= 0, INDEX'(arrives)};
      {finish, finish_queue} = {finishes >= 0, INDEX'(finishes)};
      {set_weight, weight_queue, weight} = {weighs >= 0, INDEX'(weighs), weighs_as};
      #1 $display("pick %0d", picked[policy] ? int'(picked_queue[policy]) : -1);
      clk = 1;
      #1 clk = 0;
    end
    $finish;
  end
endmodule

// Subgroup matrices, which only Dawn has: square, of halves, with f32 sums. Must come first in a kernel.
//
// Shared memory holds halves eight to a vec4u. Rows there end in one spare vector, which spreads them over the banks.
enable f16;
enable subgroups;
enable chromium_experimental_subgroup_matrix;

alias Left = subgroup_matrix_left<f16, {{ tile.side }}, {{ tile.side }}>;
alias Right = subgroup_matrix_right<f16, {{ tile.side }}, {{ tile.side }}>;
alias Sums = subgroup_matrix_result<f32, {{ tile.side }}, {{ tile.side }}>;

fn halves(low: vec4f, high: vec4f) -> vec4u {
  return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

// weight.wgsl's `fetch_block` and `unpack_block` for GGML's K types, whose superblocks hold eight blocks.
//
// In vectors of 16 bytes:
//   Q4_K  1 of scales, 8 of nibbles
//   Q5_K  1 of scales, 2 of fifth bits, 8 of nibbles
//   Q6_K  8 of nibbles, 4 of top bits, 1 of scales; each superblock's unit, an f16, is at the end of the row
// A block unpacks to signed bytes, with each code in the high bits of its byte. Its scale makes up for that.

struct Fetched { nibbles: array<vec4u, 2>, tops: array<vec4u, 2>, scales: vec4u, row: u32, block: u32 }

// Runs the caller's statements for the run of rows that holds `row`.
#macro by_run(row)
#set start = namespace(row=0, vector=0)
#for run in format.runs
  {{ "else" if not loop.first }} {{ "if %s < %du" % (row, start.row + run.rows) if not loop.last }} {
{{ caller(run, start) }}
  }
#set start.row = start.row + run.rows
#set start.vector = start.vector + run.rows * run.row_bytes // 16
#endfor
#endmacro

fn fetch_block(row: u32, block: u32) -> Fetched {
  var fetched: Fetched;
  fetched.row = row;
  fetched.block = block;
  #call(run, start) by_run("row")
    let row_start = {{ start.vector }}u + (row - {{ start.row }}u) * {{ run.row_bytes // 16 }}u;
    let at = row_start + block / 8u * {{ 2 * run.bits + 1 }}u;
    #if run.bits == 6
    #for half in range(2)
    fetched.nibbles[{{ half }}] = weights[at + (block & 4u) + block % 2u * 2u + {{ half }}u];
    fetched.tops[{{ half }}] = weights[at + (block & 4u) / 2u + {{ 8 + half }}u];
    #endfor
    fetched.scales.x = weights[row_start + {{ format.blocks // 8 * 13 }}u + block / 64u][block / 16u % 4u];
    fetched.scales.y = weights[at + 12u][block / 2u % 4u];
    #else
    #for half in range(2)
    fetched.nibbles[{{ half }}] = weights[at + (block & 6u) + {{ 2 * run.bits - 7 + half }}u];
    #if run.bits == 5
    fetched.tops[{{ half }}] = weights[at + {{ 1 + half }}u];
    #endif
    #endfor
    fetched.scales = weights[at];
    #endif
  #endcall
  return fetched;
}

fn unpack_block(fetched: Fetched) -> Block {
  var block: Block;
  let index = fetched.block % 8u;
  #call(run, start) by_run("fetched.row")
    #for half in range(2)
    #if run.bits == 4
    let codes{{ half }} = (fetched.nibbles[{{ half }}] << vec4u(4u - index % 2u * 4u)) & vec4u(0xf0f0f0f0u);
    #elif run.bits == 5
    let codes{{ half }} = (((fetched.nibbles[{{ half }}] >> vec4u(index % 2u * 4u)) << vec4u(3u)) & vec4u(0x78787878u))
      | ((fetched.tops[{{ half }}] << vec4u(7u - index)) & vec4u(0x80808080u));
    #else
    let codes{{ half }} = (((fetched.nibbles[{{ half }}] >> vec4u((index & 2u) * 2u)) << vec4u(2u)) & vec4u(0x3c3c3c3cu))
      | ((fetched.tops[{{ half }}] << vec4u(6u - index % 4u * 2u)) & vec4u(0xc0c0c0c0u));
    #endif
    block.part{{ half }} = codes{{ half }} ^ vec4u(0x80808080u);
    #endfor
    #if run.bits == 6
    let unit = unpack2x16float(fetched.scales.x >> (fetched.block / 8u % 2u * 16u)).x;
    let pair = bitcast<vec2i>(vec2u(fetched.scales.y) << (vec2u(24u, 16u) - index % 2u * 16u)) >> vec2u(24u);
    block.scale = vec2f(pair) * (unit * 0.25);
    #else
    // Six bits each of scale and minimum. Those of the last four blocks are split in two.
    let split = (vec2u(fetched.scales.w, fetched.scales.w >> 4u) & vec2u(0x0f0f0f0fu))
      | ((fetched.scales.yz >> vec2u(2u)) & vec2u(0xf0f0f0f0u));
    let pair = (select(fetched.scales.yz, split, index >= 4u) >> vec2u(index % 4u * 8u)) & vec2u(63u);
    let scale_and_minimum = vec2f(pair) * unpack2x16float(fetched.scales.x);
    block.scale = vec2f(scale_and_minimum.x * {{ 2 ** (run.bits - 8) }});
    block.offset = vec2f(scale_and_minimum.x * {{ 2 ** (run.bits - 1) }}.0 - scale_and_minimum.y);
    #endif
  #endcall
  return block;
}

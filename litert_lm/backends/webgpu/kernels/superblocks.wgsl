// weight.wgsl's `fetch_block` and `unpack_block` for GGML's K types, whose superblocks hold eight blocks.
//
// A superblock has the file's fields in the file's order. In vectors of 16 bytes:
//
//   Q4_K  1 of scales, 8 of nibbles
//   Q5_K  1 of scales, 2 of fifth bits, 8 of nibbles
//   Q6_K  8 of nibbles, 4 of top bits, 1 of scales. Its unit, an f16, is with the others at the end of the row
//
// formats.py has regrouped the codes, so that a block's nibbles are one vector, and its top bits one word or two. Each
// byte holds the same place of several quads, the first in its lowest bits. Q6_K's nibbles go 0, 2, 1, 3, 4, 6, 5, 7.
//
// A block unpacks to signed bytes, with each code in the high bits of its byte. Its scale makes up for that.

struct Fetched { nibbles: vec4u, tops: vec2u, scales: vec4u, row: u32, block: u32 }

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

#macro word_at(vector, word)
weights[{{ vector }} + ({{ word }}) / 4u][({{ word }}) % 4u]
{%- endmacro %}

fn fetch_block(row: u32, block: u32) -> Fetched {
  var fetched: Fetched;
  fetched.row = row;
  fetched.block = block;
  let index = block % 8u;
  #call(run, start) by_run("row")
    let row_start = {{ start.vector }}u + (row - {{ start.row }}u) * {{ run.row_bytes // 16 }}u;
    let at = row_start + block / 8u * {{ 2 * run.bits + 1 }}u;
    #if run.bits == 6
    fetched.nibbles = weights[at + (index & 4u) + index % 2u * 2u + index / 2u % 2u];
    fetched.tops = vec2u({% for i in range(2) %}weights[at + 8u + index / 2u][index % 2u * 2u + {{ i }}u], {% endfor %});
    fetched.scales.x = {{ word_at("row_start + BLOCKS / 8u * 13u", "block / 16u") }};
    fetched.scales.y = {{ word_at("at + 12u", "index / 2u") }};
    #else
    fetched.nibbles = weights[at + {{ 2 * run.bits - 7 }}u + index];
    fetched.scales = weights[at];
    #if run.bits == 5
    fetched.tops = vec2u({{ word_at("at + 1u", "index") }});
    #endif
    #endif
  #endcall
  return fetched;
}

fn unpack_block(fetched: Fetched) -> Block {
  var block: Block;
  let index = fetched.block % 8u;
  #call(run, start) by_run("fetched.row")
    #set top_bits = run.bits - 4
    #for half in range(2)
    block.part{{ half }} = (fetched.nibbles {{ ">> vec4u(%du)" % top_bits if half else "<< vec4u(%du)" % (4 - top_bits) }})
      & vec4u({{ 0xf0f0f0f0 // 2 ** top_bits }}u);
    #if top_bits
    let shifts{{ half }} = vec4u({% for i in range(4) %}{{ 8 - top_bits - (4 * half + i) // top_bits * top_bits }}u, {% endfor %});
    block.part{{ half }} |= (fetched.tops.xyxy << shifts{{ half }}) & vec4u({{ (256 - 2 ** (8 - top_bits)) * 0x01010101 }}u);
    #endif
    block.part{{ half }} ^= vec4u(0x80808080u);
    #endfor
    #if run.bits == 6
    let unit = unpack2x16float(fetched.scales.x >> (fetched.block / 8u % 2u * 16u)).x;
    let pair = bitcast<vec2i>(fetched.scales.yy << (vec2u(24u, 16u) - index % 2u * 16u)) >> vec2u(24u);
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

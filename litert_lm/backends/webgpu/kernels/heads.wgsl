// Makes query, key and value heads from their projections: a chain, a norm, RoPE and a chain, each optional.
//
// `parts` lists the kinds that a kernel needs. A thread makes one quad, and QUADS adjacent threads make a head.
#from "common.wgsl" import chain, reduction

// Not floats, because some phases would be NaNs.
var<storage, read> constants: array<u32>;
fn constant(at: u32) -> f32 { return bitcast<f32>(constants[at]); }
#for part in parts
var<storage, read> {{ part.name }}: array<f32>;
{{ chain(part.name ~ "_before", part.before) }}
{{ chain(part.name ~ "_after", part.after) }}
#endfor
#set normalises = parts | selectattr("norm") | list
{{ reduction("head_sum", "sum", threads, layout.quads) if normalises }}

#for part in parts
// An element before its division by the root mean square, which commutes with RoPE; and its square.
fn {{ part.name }}_element(row: u32, head: u32, position: u32, element: u32) -> vec2f {
  if element >= {{ layout.head_size }}u { return vec2f(); }
  let first = row * {{ part.stride }}u + {{ part.offset }}u + head * {{ layout.head_size }}u;
  let raw = {{ part.name }}_before({{ part.name }}[first + element]);
  #set gain = " * constant(%du + %%s)" % part.norm.gain if part.norm else " /* %s */"
  let own = raw{{ gain % "element" }};
  #if part.rope
  let pair = element % {{ part.rope.pairs }}u;
  let leads = element < {{ part.rope.pairs }}u;
  let partner = pair + select(0u, {{ part.rope.pairs }}u, leads);
  let other = {{ part.name }}_before({{ part.name }}[first + partner]){{ gain % "partner" }};
  let turn = rotation(position, constants[{{ part.rope.phases }}u + pair]) * {{ part.rope.magnitude | f32 }};
  let turned = own * turn.x + select(other, -other, leads) * turn.y;
  return vec2f(select(own, turned, element < {{ 2 * part.rope.pairs }}u), raw * raw);
  #else
  return vec2f(own, raw * raw);
  #endif
}
#endfor

// All threads must call this. `part` indexes `parts`; a larger one gives zeros.
fn make_quad(row: u32, part: u32, head: u32, position: u32, thread: u32) -> vec4f {
  var quad = vec4f();
  var squares = 0.0;
  #for part in parts
  if part == {{ loop.index0 }}u {
    #for i in range(4)
    let element{{ i }} = {{ part.name }}_element(row, head, position, thread % QUADS * 4u + {{ i }}u);
    quad[{{ i }}] = element{{ i }}.x;
    squares += element{{ i }}.y;
    #endfor
  }
  #endfor
  #if normalises
  let mean_square = head_sum(squares, thread) / {{ layout.head_size }}.0;
  #for part in parts
  #if part.norm
  if part == {{ loop.index0 }}u { quad *= inverseSqrt(mean_square + {{ part.norm.epsilon | f32 }}); }
  #endif
  #endfor
  #endif
  #for part in parts
  #if part.after
  if part == {{ loop.index0 }}u {
    let inside = thread % QUADS * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u({{ layout.head_size }}u);
    quad = select(vec4f(), {{ part.name }}_after_quad(quad), inside);
  }
  #endif
  #endfor
  return quad;
}

// One layer's KV cache: [slot][position modulo capacity][keys, then values][head][quad], in halves or in floats.

const QUADS = {{ layout.quads }}u;
const VALUES = {{ layout.heads }}u * QUADS;  // from a head's keys to its values
alias Stored = {{ "vec2u" if layout.halves else "vec4f" }};
var<storage, {{ "read_write" if writes_cache else "read" }}> cache: array<Stored>;

fn keys_at(slot: u32, position: u32, head: u32) -> u32 {
  return (slot * {{ layout.capacity }}u + position % {{ layout.capacity }}u) * 2u * VALUES + head * QUADS;
}

#if layout.halves
fn to_stored(quad: vec4f) -> Stored { return vec2u(pack2x16float(quad.xy), pack2x16float(quad.zw)); }
fn from_stored(quad: Stored) -> vec4f { return vec4f(unpack2x16float(quad.x), unpack2x16float(quad.y)); }
#else
fn to_stored(quad: vec4f) -> Stored { return quad; }
fn from_stored(quad: Stored) -> vec4f { return quad; }
#endif

fn first_visible(row: Row) -> u32 {
  let behind = min((row.sight >> 16u) - 1u, {{ "%du" % (layout.window - 1) if layout.window else "row.position" }});
  return row.position - min(behind, row.position);
}

fn last_visible(row: Row) -> u32 {
  return row.position + {{ "min(row.sight & 0xffffu, %du)" % (layout.window - 1) if layout.window else "(row.sight & 0xffffu)" }};
}

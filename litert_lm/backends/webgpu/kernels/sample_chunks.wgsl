// Summarises the logits, a workgroup for each row (x) and chunk (y). With `adjusts`, it applies marks and masks first,
// and keeps the result for sample_pick.wgsl.
#from "common.wgsl" import reader, writer
#include "sample.wgsl"
{{ reader("logits", vocabulary) }}
var<storage, read_write> chunks: array<Chunk>;

#if adjusts
{{ writer("adjusted", vocabulary) }}
var<storage, read_write> marks: array<u32>;
var<storage, read> masks: array<u32>;

fn adjust(logit: f32, row: u32, token: u32, pick: Pick) -> f32 {
  if token >= VOCABULARY { return LOWEST; }
  let allowed = pick.masked == 0u || ((masks[row * {{ ceil_div(vocabulary, 32) }}u + token / 32u] >> (token % 32u)) & 1u) == 1u;
  let mark = marks[row * VOCABULARY + token];
  if mark != 0u { marks[row * VOCABULARY + token] = 0u; }
  if !allowed || mark >= BANNED { return LOWEST; }
  if mark == 0u { return logit; }
  let scaled = select(logit * pick.repetition_penalty, logit / pick.repetition_penalty, logit > 0.0);
  return scaled - pick.presence_penalty - f32(mark) * pick.frequency_penalty;
}
#endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let pick = picks[group.x];
  var chunk = EMPTY;
  #for first in range(0, chunk_size // 4, threads)
  {
    let quad = group.y * CHUNK_QUADS + {{ first }}u + thread;
    let raw = select(vec4f(LOWEST), logits_quad(group.x, quad), tokens_of(quad) < vec4u(VOCABULARY));
    #if adjusts
    let kept = vec4f({% for i in range(4) %}adjust(raw[{{ i }}], group.x, quad * 4u + {{ i }}u, pick), {% endfor %});
    store_adjusted(group.x, quad, kept);
    #endif
    let summary = summarise(raw, {{ "kept" if adjusts else "raw" }}, quad, pick, step_rows[group.x].position);
    chunk = {{ "join(chunk, summary, pick.temperature)" if first else "summary" }};
  }
  #endfor
  chunk = join_all(chunk, pick.temperature, thread);
  if thread == 0u { chunks[group.x * CHUNKS + group.y] = chunk; }
}

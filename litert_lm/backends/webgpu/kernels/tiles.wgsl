// What the plain and the subgroup-matrix forms of the tiled kernels share. Import it `with context`.

// The part of a product that this workgroup has, and the blocks of weights that this thread stages.
// Spare threads repeat the last block.
#macro product_tile(threads, halves, weight_loads)
#set share = ceil_div(ceil_div(format.blocks, tile.blocks), tile.splits) * tile.blocks
  let first_row = group.x * {{ tile.rows }}u;
  let first_column = group.y * {{ tile.columns // halves }}u;
  let first_block = group.z * {{ share }}u;
  let end_block = min(first_block + {{ share }}u, BLOCKS);
  #for j in range(weight_loads)
  let weight_item{{ j }} = min(thread + {{ j * threads }}u, {{ tile.columns * tile.blocks - 1 }}u);
  let tile_column{{ j }} = weight_item{{ j }} / {{ tile.blocks }}u;
  let weight_row{{ j }} = weight_row(first_column + tile_column{{ j }} % {{ tile.columns // halves }}u, tile_column{{ j }} / {{ tile.columns // halves }}u);
  var next_block{{ j }}: Fetched;
  #endfor
#endmacro

#macro fetch_weights(block, weight_loads)
    #for j in range(weight_loads)
    next_block{{ j }} = fetch_block(weight_row{{ j }}, min({{ block }} + weight_item{{ j }} % {{ tile.blocks }}u, BLOCKS - 1u));
    #endfor
#endmacro

// The rows that this workgroup attends for, and its share of the positions that they see, in whole rounds of `keys`.
#macro attention_tile(keys)
  let first_row = group.x * {{ tile.rows }}u;
  let row = step_rows[first_row];
  let last_row = min(row.rows_left_in_span, {{ tile.rows - 1 }}u);
  let cache_head = group.y / {{ query_heads // layout.heads }}u;
  let first = first_visible(row);
  let last = last_visible(step_rows[first_row + last_row]);
  let share = ((last - first) / {{ tile.splits * keys }}u + 1u) * {{ keys }}u;
  let start = first + group.z * share;
  let end = min(start + share, last + 1u);
#endmacro

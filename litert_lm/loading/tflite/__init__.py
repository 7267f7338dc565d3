"""TFLite graphs: `schema` reads them, `importer` translates them op by op, and `lifting` finds the large ops."""

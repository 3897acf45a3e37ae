"""From benchmarks and tables to token ids, in the order that training sees them."""

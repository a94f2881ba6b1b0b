"""`lazy_logits`: a head's result as a stand-in, which losses and metrics read a tile at a time."""

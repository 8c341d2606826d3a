"""The tuned path for transformers' decoders: packing, attention, the chunked head and the sampler."""

"""Row-invariant CPU kernels: the bits of a row depend on nothing but its own history."""

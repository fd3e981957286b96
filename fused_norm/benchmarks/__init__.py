"""Times fused_norm beside its peers. It needs `pip install "fused-norm[benchmark]"`."""

"""Array stores: HDF5 files, Zarr stores and safetensors files."""

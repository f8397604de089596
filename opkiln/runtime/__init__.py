"""Loading a module and running it: in this process, under QEMU, on a device or on a GPU. Nothing here imports TVM."""

"""Builds made-up sysfs and /dev trees of TPU hosts. Only our own code may ever see them."""

# device id, subsystem id, whether its nodes are under /dev/vfio, PCI functions per chip
HARDWARE = {
    "v2": ("0x0027", "0x004e", False, 1),
    "v3": ("0x0027", "0x004f", False, 1),
    "v4": ("0x005e", "0x0000", False, 1),
    "v5e": ("0x0063", "0x0000", True, 1),
    "v5p": ("0x0062", "0x0000", True, 1),
    "v6e": ("0x006f", "0x0000", True, 1),
    "v7": ("0x0076", "0x0000", True, 2),
    "unknown": ("0x0999", "0x0000", True, 1),
}


def add_function(root, address, **attributes):
    path = root / "sys/bus/pci/devices" / address
    path.mkdir(parents=True)
    for name, value in ({"vendor": "0x1ae0", "class": "0xff0000"} | attributes).items():
        (path / name).write_text(value + "\n")
    return path


def machine(root, generation, chips=4, hidden=()):
    device, subsystem, vfio, functions = HARDWARE[generation]
    (root / "dev/vfio").mkdir(parents=True)
    for chip in range(chips):
        for function in range(functions):
            address = f"0000:00:{chip + 4:02x}.{function}"
            path = add_function(root, address, device=device, subsystem_device=subsystem)
            group = 20 + chip * functions + function
            if vfio:
                (path / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
            if chip not in hidden:
                (root / "dev" / (f"vfio/{group}" if vfio else f"accel{chip}")).touch()
    return root

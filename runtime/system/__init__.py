"""The machine and its files: errors, text files, disks, processors, devices and child processes."""

"""Videos, placed by a GPX track or by GoPro's embedded one."""

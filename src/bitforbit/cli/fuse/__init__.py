"""`bitforbit fuse`"""

from gpu_support import bench

__all__ = ["bench"]

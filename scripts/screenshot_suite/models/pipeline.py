from models.device import dispatch


def wait_for_transfer(queue):
    import iree.runtime as rt

    done = queue.create_semaphore(0)
    rt.HalFence.create_at(done, 1).wait()


def export(device, name, dtype):
    import iree.runtime as rt

    print(f"\x1b[36mcompile\x1b[0m  {name}_{dtype}.mlir")
    dispatch(device, "export")
    print(f"\x1b[36mload\x1b[0m     {name}_{dtype}.vmfb \x1b[32mok\x1b[0m")
    device.hold(2)
    device.load(0)
    print("\x1b[36minvoke\x1b[0m   forward(latents, steps=4)")
    print("\x1b[33mwait\x1b[0m     transfer to host")
    if dtype == "bf16":
        wait_for_transfer(rt.get_device("local-task"))
    return name

"""gpu.py: compare asctool's run time on a GPU with a plain PyTorch loop on the GPU, and with asctool on the CPU."""

import inputs
from measure import measure_asctool, measure_baseline, print_heading, print_row

EPOCHS = 5

if __name__ == "__main__":
    print_heading("On a GPU")
    store = inputs.make_store(2560)
    for recipe in "han2016", "han2017":
        options = "--label-regex", "^[a-z]+", "--recipe", recipe, "--epochs", EPOCHS, "--set", "validation=0"
        print_row(
            f"`{recipe}`, {EPOCHS} epochs of 25,600 windows",
            measure_asctool("train", store, *options, "--device", "cuda", "-o", "OUT/model"),
            "plain PyTorch loop, on the GPU",
            measure_baseline("train", store, recipe, 43, EPOCHS),
        )
    arguments = "extract", inputs.make_clips(100), "--view", "hpss", "-o", "OUT/store"
    print_row(
        "`hpss`, 100 clips of 10 s",
        measure_asctool(*arguments, "--device", "cuda"),
        "`--device cpu`",
        measure_asctool(*arguments, "--device", "cpu"),
    )

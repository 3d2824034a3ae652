"""The device, its memory and its launches, as the checks steer and watch them."""

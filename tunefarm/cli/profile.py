"""`tunefarm profile`: where a bundle's time goes, here or on a board."""

from contextlib import closing
from dataclasses import replace

from tunefarm.cli import options
from tunefarm.cli.text import plain, print_json, say


def profile(folder: options.BundleFolder, place: options.Boards = None, as_json: options.Json = False) -> None:
    """Show each kernel's time inside the whole model, what bounds it, and the energy of a frame."""
    from tunefarm.bundle import loaded_here, read_graph
    from tunefarm.device.onboard.profile import profile_lines

    if place:
        from tunefarm.boards.session.fitting import wait_for_fitting_board
        from tunefarm.boards.session.profiling import profile_on_board

        place = replace(place, seeded_only=read_graph(folder)["random_weights"])
        with closing(wait_for_fitting_board(place, folder, options.COMMAND_LEASE_S, say)) as runner:
            found = {**profile_on_board(runner, folder), "board": runner.board.name}
    else:
        with loaded_here(folder) as bundle:
            bundle.run_tensors(bundle.seeded_inputs())
            found = {**bundle.profile(), "board": None}
    if as_json:
        print_json(found)
    else:
        print("\n".join(map(plain, profile_lines(found))))

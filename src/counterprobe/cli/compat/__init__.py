"""Commands that take other projects' flags and write their file names."""

from counterprobe.cli.compat import code_transfer, huawei_cup, vgmed
from counterprobe.cli.options import App

app = App(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run a study with the flags and output files of existing scripts.",
)
for _name, _summary in vgmed.COMMANDS.items():
    app.command(_name, help=_summary)(vgmed.vgmed)
app.command("code-transfer")(code_transfer.code_transfer)
app.command()(huawei_cup.q3)
app.command()(huawei_cup.router_heatmaps)

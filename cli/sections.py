"""Groups a command's options in its --help."""

import click

# The options that are in no section come first. A section lists its options by their first long flag.
_SECTIONS = {
    "Inputs": "--input --inputs --random-inputs --seed --load-state --save-state",
    "Photos and recordings": "--fit --sample-rate --frames --hop --feed-back",
    "Provider": "--ep --ep-option --threads --device --compute-units --allow-fallback --no-check",
    "The model's inputs and outputs": "--function --shape --batch --outputs --io-type --default",
    "Target": "--target --precision --arch --quantize --int8-activations --tune --without --tokenizer",
    "Weights": "--weights --synthetic-weights --external-data --expand-weights --keep-compressed",
}


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        titles = {flag: title for title, flags in _SECTIONS.items() for flag in flags.split()}
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *_SECTIONS)}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                flag = next(flag for flag in parameter.opts if flag.startswith("--"))
                rows[titles.get(flag, "Options")].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title], col_max=26)

"""`Deliver`, the handler that copies an item's files to another system's folder."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from jobflow.files.delivery import Delivery
from jobflow.files.destination import Location
from jobflow.files.patterns import Patterns, split_patterns
from jobflow.files.readiness import check_suffix
from jobflow.files.safe_names import Namer
from jobflow.files.systems import Place, locate
from jobflow.handlers import naming
from jobflow.model.files import File
from jobflow.model.item import Item
from jobflow.model.outcomes import Fail
from jobflow.values import checks


@attrs.frozen(repr=False, eq=False)
class Deliver:
    """A handler that copies an item's inputs and outputs to a folder, whole and without replacing a file.

        Job("archive", Deliver("sftp://erp/in", "*.pdf", name="{created:%Y}/{data[number]}{suffix}"))

    Settings:
        location: A path or a URL, as for `Folder`. It is made if it is missing.
        pattern: The names of the inputs and outputs to deliver, in any letter case. Default: "*".
        name: What each is called there: a template with the fields `name`, `stem`, `suffix`, `id`, `created`,
            `data[...]` and `tags[...]`, or a function of the item and the file. Default: "{name}".
        marker: An ending such as ".done". Once all the files are there, each gets an empty file with that
            added to its name. Default: none.
        sole_writer: Says that no other program writes to `location`. Where a rename may replace a file, as on
            FTP, names then need not hold the item's id. Default: False.
        storage_options: Settings for a URL's filesystem, such as credentials. Default: none.
        filesystem: An fsspec filesystem or a `FileSystem` that `location` is on. Default: chosen from
            `location`.
    """

    location: Location
    pattern: tuple[str, ...] = attrs.field(default=("*",), converter=split_patterns)
    name: str | Callable[[Item, File], str] = attrs.field(default="{name}", kw_only=True)
    marker: str | None = attrs.field(default=None, kw_only=True)
    sole_writer: bool = attrs.field(default=False, kw_only=True)
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    filesystem: object = attrs.field(default=None, kw_only=True)
    place: Place = attrs.field(init=False)

    @place.default
    def _place(self) -> Place:
        return locate(self.location, self.filesystem, self.storage_options)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.name, str):
            naming.check_template(self.name)
        else:
            checks.function(self.name, "name")
        checks.flag(self.sole_writer, "sole_writer")
        if self.marker is not None:
            check_suffix(self.marker, "marker")

    async def __call__(self, item: Item) -> None:
        if item.run is None or (step := item.run.new_step()) is None:
            raise Fail("Deliver works only in the engine's own process. Leave out its job's run_in.")
        delivery = Delivery(self.place, self.marker, item, step, is_sole_writer=self.sole_writer)
        await delivery.run(lambda: self._named_files(item))

    def _named_files(self, item: Item) -> dict[str, File]:
        patterns, namer, files = Patterns(self.pattern, ignore_case=True), Namer(), {}
        for file in (*item.files, *item.outputs.values()):
            if patterns.matches(file.name):
                given = (
                    naming.filled(self.name, item, file)
                    if isinstance(self.name, str)
                    else self.name(item, file)
                )
                files[namer.unique(naming.below_location(given))] = file
        return files

    def __repr__(self) -> str:
        return f"Deliver({self.place.address!r}, {', '.join(self.pattern)!r})"

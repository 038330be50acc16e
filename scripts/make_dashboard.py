"""Prints the Grafana dashboard, which is kept in grafana/dashboards/spectune.json.

Its queries use no recording rule, so it works with any Prometheus that scrapes the daemon.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = TypeVar("Panel", stat.Panel, timeseries.Panel, bargauge.Panel)

SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
ACCEPTED, DRAFTS = "spec_decode_num_accepted_tokens", "spec_decode_num_drafts"
ACCEPTED_AT, REACHED_AT = f"{ACCEPTED}_per_pos", "spec_decode_num_reached_per_pos"


def series(name: str) -> str:
    return f'spectune_{name}{{instance=~"$instance"}}'


def summed(vector: str, by: str) -> str:
    return f"sum by ({by}) ({vector})" if by else f"sum({vector})"


def rate(counter: str, by: str = "") -> str:
    return summed(f"rate({series(f'{counter}_total')}[$__rate_interval])", by)


def total(counter: str, by: str = "") -> str:
    return summed(f"increase({series(f'{counter}_total')}[$__range])", by)


def ratio(above: str, below: str) -> str:
    """A gap while nothing happens, in place of 0 / 0."""
    return f"{above} / ({below} > 0)"


def quantiles(histogram: str) -> dict[str, str]:
    buckets = f"sum by (le) (rate({series(f'{histogram}_bucket')}[$__rate_interval]))"
    return {f"p{share}": f"histogram_quantile({share / 100}, {buckets})" for share in (50, 95, 99)}


def filled(panel: Panel, title: str, about: str, unit: str, queries: dict[str, str]) -> Panel:
    """`queries` are keyed by their legends."""
    for number, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().ref_id(chr(ord("A") + number)).datasource(SOURCE)
        query = query.expr(expression).legend_format(legend)
        if isinstance(panel, bargauge.Panel):
            query.format(PromQueryFormat.TABLE)
        panel.with_target(query.range() if isinstance(panel, timeseries.Panel) else query.instant())
    return panel.title(title).description(about).unit(unit).datasource(SOURCE)


def colours(base: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    levels = [model.Threshold(value, colour) for value, colour in [(None, base), *steps]]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(levels)


def number(title: str, about: str, unit: str, query: str) -> stat.Panel:
    panel = filled(stat.Panel(), title, about, unit, {title: query}).span(6).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.thresholds(colours("blue")).no_value("idle")


def lines(title: str, about: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(style.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI)
    panel = filled(timeseries.Panel(), title, about, unit, queries).span(8).height(8).min(0)
    return panel.legend(legend).tooltip(tooltip.sort(style.SortOrder.DESCENDING)).fill_opacity(8)


def stack(title: str, about: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(style.StackingMode.NORMAL)
    return lines(title, about, unit, queries).stacking(stacking).fill_opacity(60)


def by_position(title: str, about: str, query: str) -> bargauge.Panel:
    """Prometheus promises no order, so the bars are rows of a table, sorted by position."""
    panel = filled(bargauge.Panel(), title, about, "percentunit", {"{{position}}": query})
    as_number = {"conversions": [{"targetField": "position", "destinationType": "number"}]}
    as_text = {"conversions": [{"targetField": "position", "destinationType": "string"}]}
    for name, options in [
        ("convertFieldType", as_number),
        ("sortBy", {"sort": [{"field": "position"}]}),
        ("convertFieldType", as_text),
    ]:
        panel.with_transformation(model.DataTransformerConfig(id_val=name, options=options))
    panel.span(12).height(8).min(0).max(1).decimals(0).thresholds(colours("green"))
    panel.display_mode(style.BarGaugeDisplayMode.BASIC).orientation(style.VizOrientation.VERTICAL)
    return panel.reduce_options(common.ReduceDataOptions().values(True).limit(64))


def gain() -> list[stat.Panel | timeseries.Panel]:
    plain, spent, tokens = "target_only_seconds", "decode_seconds", "generation_tokens"
    verdict = colours("red", (0.95, "text"), (1.05, "green"))
    modelled = "The time with no draft is modelled, from the cost curve that the tuner measures."
    return [
        number("Speed-up", modelled, "suffix:×", ratio(total(plain), total(spent)))
        .thresholds(verdict)
        .decimals(2),
        number("Time saved", modelled, "s", f"{total(plain)} - {total(spent)}"),
        number(
            "Tokens from drafts",
            "The share of generated tokens that needed no target pass of their own.",
            "percentunit",
            ratio(total(ACCEPTED), total(tokens)),
        ),
        number(
            "Speed-up ever",
            "Over all that this set-up has served, across restarts.",
            "suffix:×",
            f"avg({series('speedup_ratio')} > 0)",
        )
        .thresholds(verdict)
        .decimals(2),
        lines(
            "Speed-up over time",
            f"Under the line at 1, drafting loses. {modelled}",
            "suffix:×",
            {"speed-up": ratio(rate(plain), rate(spent))},
        )
        .thresholds(colours("transparent", (1, "text")))
        .thresholds_style(
            common.GraphThresholdsStyleConfig().mode(style.GraphThresholdsStyleMode.DASHED)
        )
        .span(12),
        lines(
            "Speed while generating",
            modelled,
            "suffix: tokens/s",
            {
                "as served": ratio(rate("decode_tokens"), rate(spent)),
                "with no draft": ratio(rate("decode_tokens"), rate(plain)),
            },
        ).span(12),
    ]


def arms() -> list[timeseries.Panel]:
    speed = f"avg by (regime, arm) ({series('arm_tokens_per_second')})"
    leads = f"max by (regime, arm) ({series('arm_leader')}) == 1"
    return [
        stack(
            "Steps by arm",
            "Which arms play. The thin bands are exploration.",
            "percentunit",
            {"{{arm}}": f"({rate('arm_pulls', 'arm')} > 0) / scalar({rate('arm_pulls')})"},
        ).max(1),
        lines(
            "The leader's speed",
            "The tuner's estimate on recent text. A new colour is a new leader.",
            "suffix: tokens/s",
            {"{{arm}} ({{regime}})": f"{speed} > 0 and {leads}"},
        ),
        stack(
            "Why each step's arm was chosen",
            "The leader drafting or not, exploration, or a probe of a quarantined arm.",
            "suffix: steps/s",
            {"{{kind}}": rate("selections", "kind")},
        ),
    ]


def quarantines() -> list[timeseries.Panel]:
    events = ["quarantines", "recoveries", "resets"]
    shares = {"probes": "probe_seconds", "choosing and learning": "tuner_seconds"}
    return [
        lines(
            "Arms in quarantine",
            "Arms shown to be well below the leader. Only probes play them.",
            "none",
            {"{{regime}}": f"sum by (regime) ({series('arm_quarantined')})"},
        ),
        lines(
            "Quarantines, recoveries and resets",
            "A reset is a change of task, after which acceptance is learned again.",
            "suffix: a minute",
            {name: f"60 * {rate(name)}" for name in events},
        ),
        lines(
            "What tuning costs",
            "As a share of the time spent generating.",
            "percentunit",
            {legend: ratio(rate(name), rate("decode_seconds")) for legend, name in shares.items()},
        ),
    ]


def acceptance() -> list[bargauge.Panel | timeseries.Panel]:
    drafted = rate("drafter_draft_tokens", "drafter")
    accepted = rate("drafter_accepted_tokens", "drafter")
    accepted_at, reached_at = total(ACCEPTED_AT, "position"), total(REACHED_AT, "position")
    return [
        by_position(
            "Acceptance by position, once reached",
            "Of the drafts that were accepted up to a position and had a token there.",
            ratio(accepted_at, reached_at),
        ),
        by_position(
            "Drafts accepted through each position",
            "Of all drafts.",
            f"({accepted_at} and {reached_at} > 0) / scalar({total(DRAFTS)})",
        ),
        lines(
            "Acceptance by drafter",
            "Accepted tokens over drafted tokens.",
            "percentunit",
            {"{{drafter}}": ratio(accepted, drafted)},
        ).max(1),
        lines(
            "Cost by drafter",
            "Its own time for each token that it drafts.",
            "s",
            {"{{drafter}}": ratio(rate("drafter_seconds", "drafter"), drafted)},
        ),
        stack(
            "Accepted tokens by drafter",
            "Where the gain comes from.",
            "suffix: tokens/s",
            {"{{drafter}}": accepted},
        ),
    ]


def latency() -> list[timeseries.Panel]:
    panels = [
        ("Time to first token", "From arrival.", "time_to_first_token_seconds"),
        ("Time a token", "Each request's mean, after its first.", "time_per_output_token_seconds"),
        ("Time in the queue", "From arrival until there is room.", "request_queue_seconds"),
        ("Time a request", "From arrival to its last token.", "request_duration_seconds"),
    ]
    return [lines(title, about, "s", quantiles(name)).span(6) for title, about, name in panels]


def load() -> list[timeseries.Panel]:
    held = {state: f"sum({series(f'requests_{state}')})" for state in ("running", "waiting")}
    ended = {"{{outcome}}": rate("requests", "outcome")}
    tokens = {
        "generated": rate("generation_tokens"),
        "prompt, prefilled": rate("prompt_tokens"),
        "prompt, cached": rate("prompt_tokens_cached"),
    }
    phases = {"{{phase}}": rate("phase_seconds", "phase")}
    return [
        stack(
            "Requests in hand", "-np run at once, and one more for another client.", "none", held
        ).span(6),
        stack("Requests ended", "By how they ended.", "reqps", ended).span(6),
        lines("Tokens", "Over the wall clock, idle or not.", "suffix: tokens/s", tokens).span(6),
        stack("The engine's time", "At 100% it is never idle.", "percentunit", phases).span(6),
    ]


def trouble() -> list[stat.Panel | timeseries.Panel]:
    fullness = f"max({series('requests_waiting')} / {series('queue_limit_requests')})"
    refused = {"{{status}} {{cause}}": f"{rate('refusals', 'status, cause')} > 0"}
    return [
        number("Answered", "Requests that ran.", "none", total("key_requests")).span(8).decimals(0),
        number("Refused", "For any cause.", "none", total("refusals")).span(8).decimals(0),
        number("Failed", "Through our fault.", "none", total("failures")).span(8).decimals(0),
        lines("The queue", "At 100%, clients get 429.", "percentunit", {"full": fullness}),
        stack("Refusals", "By status and cause.", "reqps", refused),
        lines("Failures", "The log has each one's cause.", "reqps", {"failed": rate("failures")}),
    ]


def keys() -> list[timeseries.Panel]:
    requests = rate("key_requests", "key")
    tokens = {
        "{{key}}, generated": rate("key_generation_tokens", "key"),
        "{{key}}, prefilled": rate("key_prompt_tokens", "key"),
    }
    waits = {"{{key}}": ratio(rate("key_queue_seconds", "key"), requests)}
    return [
        stack("Requests by key", "As they end.", "reqps", {"{{key}}": requests}),
        lines("Tokens by key", "Counted as each request ends.", "suffix: tokens/s", tokens),
        lines("Waiting by key", "A request's mean time in the queue.", "s", waits),
    ]


def build() -> model.Dashboard:
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    instance = dashboard.QueryVariable("instance").label("Daemon").datasource(SOURCE)
    instance.query("label_values(spectune_requests_running, instance)")
    instance.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).multi(True).include_all(True)
    board = dashboard.Dashboard("spectune").uid("spectune").tags(["spectune", "llm"])
    board.time("now-1h", "now").refresh("30s").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(source).with_variable(instance.all_value(".*"))
    rows: dict[str, Sequence[stat.Panel | timeseries.Panel | bargauge.Panel]] = {
        "How much is speculation buying me?": gain(),
        "Arms": arms(),
        "Quarantines": quarantines(),
        "Acceptance": acceptance(),
        "Latency": latency(),
        "Load": load(),
        "Refusals and failures": trouble(),
        "Keys": keys(),
    }
    numbers = itertools.count(1)
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title).id(next(numbers)))
        for panel in panels:
            board.with_panel(panel.id(next(numbers)))
    return board.build()


if __name__ == "__main__":
    fields = {"id": None, **build().to_json()}  # Grafana assigns the id, and wants it null.
    print(JSONEncoder(sort_keys=True, indent=2).encode(fields))

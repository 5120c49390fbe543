"""The TypedDicts by which the plan and the workers read a spec have the keys that the schema validates."""

import typing

import pytest

from enginebuild.common import settings
from enginebuild.spec import data, dimensions, merged, resolved, schema, sources
from enginebuild.spec.settings import Budget, Convert, GraphEdits, Options, Tune

SECTIONS = {
    settings.FileSettings: sources._File,
    settings.InputSettings: dimensions._Input,
    settings.CallSettings: sources.Call,
    settings.ExportSettings: sources.Export,
    settings.GraphSettings: GraphEdits,
    settings.ConvertSettings: Convert,
    settings.RepoSettings: sources._Repo,
    settings.ImageSettings: data._Image,
    settings.PreprocessSettings: data._Preprocess,
    settings.BuilderOptions: Options,
    settings.TuneSettings: Tune,
    settings.BudgetSettings: Budget,
    settings.TritonSettings: schema._Triton,
}
COMPLETED_BY_THE_PLAN = {settings.DataSettings, settings.Preprocess, settings.HubFiles}
TYPED_DICTS = [each for each in vars(settings).values() if typing.is_typeddict(each)]


@pytest.mark.parametrize(
    "typed_dict", [each for each in TYPED_DICTS if each not in COMPLETED_BY_THE_PLAN], ids=lambda t: t.__name__
)
def test_each_type_of_settings_has_the_keys_of_its_section(typed_dict):
    assert typed_dict in SECTIONS, "name its section in the table above"
    keys = {field.alias or name for name, field in SECTIONS[typed_dict].model_fields.items()}
    assert set(typed_dict.__annotations__) == keys


def test_a_merged_model_has_the_fields_of_a_resolved_one():
    assert {"name", *merged.ModelJson.__annotations__} == set(resolved.Model._fields)


def test_a_step_is_given_each_key_of_a_data_set_and_three_more():
    added_by_the_plan = {"preprocess", "classes", "profiles"}
    assert set(settings.DataSettings.__annotations__) == set(data._Data.model_fields) | added_by_the_plan

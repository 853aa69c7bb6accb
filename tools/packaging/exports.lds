# What the public headers declare and do not define.
{
  global:
    extern "C++" {
      tiepoint::Checkpoint::*;
      tiepoint::Checkpointer::?Checkpointer*;
      tiepoint::Checkpointer::Abandon*;
      tiepoint::Checkpointer::Close*;
      tiepoint::Checkpointer::Join*;
      tiepoint::Checkpointer::Latest*;
      tiepoint::Checkpointer::Load*;
      tiepoint::Checkpointer::Open*;
      tiepoint::Checkpointer::Prepare*;
      tiepoint::Checkpointer::Request*;
      tiepoint::Checkpointer::Save*;
      tiepoint::Checkpointer::Should*;
      tiepoint::Checkpointer::SkipSnapshot*;
      tiepoint::Checkpointer::Snapshot*;
      tiepoint::Checkpointer::Wait*;
      tiepoint::Checkpointer::run*;
      tiepoint::PendingSave::*;
      tiepoint::RunClient::*;
      tiepoint::Tensor::*;
      tiepoint::Value::*;
      tiepoint::AllDTypes*;
      tiepoint::BitWidth*;
      tiepoint::DTypeName*;
      tiepoint::ParseDType*;
      tiepoint::KindOf*;
      tiepoint::WithKind*;
      tiepoint::LayoutError*;
      tiepoint::MismatchError*;
      tiepoint::OutcomeUnknownError*;
      "tiepoint::operator==(tiepoint::Value const&, tiepoint::Value const&)";
    };
  local: *;
};

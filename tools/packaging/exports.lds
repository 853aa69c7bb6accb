# What the public headers declare and do not define.
{
  global:
    extern "C++" {
      tiepoint::Checkpoint::*;
      tiepoint::Checkpointer::*;
      tiepoint::CommitStream::*;
      tiepoint::CopyCheckpoint*;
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

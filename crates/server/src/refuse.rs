//! The frame that refuses each kind of request. Clients wait for a particular one, and time out on any other.

use protocol::command::{self, LookupType, PartitionedMetadataType, Refusal2, Refusal3, Refusal4};
use protocol::{Command, Kind};

use crate::end::Refusal;

/// The reply that refuses request `id`, if such a request is answered at all.
pub(crate) fn refusal(kind: Kind, id: u64, Refusal { code, text }: Refusal) -> Option<Command> {
    let request_id = id;
    let error = Some(code.into());
    let message = Some(text);
    Some(match kind {
        Kind::Lookup => {
            let response = Some(LookupType::Failed.into());
            Command::LookupResponse(command::LookupResponse {
                request_id,
                response,
                error,
                message,
                ..Default::default()
            })
        }
        Kind::PartitionedMetadata => {
            let response = Some(PartitionedMetadataType::Failed.into());
            let body = command::PartitionedMetadataResponse { partitions: None, request_id, response, error, message };
            Command::PartitionedMetadataResponse(body)
        }
        Kind::GetSchema => Command::GetSchemaResponse(command::GetSchemaResponse {
            request_id,
            error_code: error,
            error_message: message,
            ..Default::default()
        }),
        Kind::GetOrCreateSchema => Command::GetOrCreateSchemaResponse(command::GetOrCreateSchemaResponse {
            request_id,
            error_code: error,
            error_message: message,
            schema_version: None,
        }),
        Kind::ConsumerStats => Command::ConsumerStatsResponse(command::ConsumerStatsResponse {
            request_id,
            error_code: error,
            error_message: message,
            ..Default::default()
        }),
        Kind::NewTxn => Command::NewTxnResponse(Refusal4 { id, error, message }),
        Kind::AddPartitionToTxn => Command::AddPartitionToTxnResponse(Refusal4 { id, error, message }),
        Kind::AddSubscriptionToTxn => Command::AddSubscriptionToTxnResponse(Refusal4 { id, error, message }),
        Kind::EndTxn => Command::EndTxnResponse(Refusal4 { id, error, message }),
        Kind::EndTxnOnPartition => Command::EndTxnOnPartitionResponse(Refusal4 { id, error, message }),
        Kind::EndTxnOnSubscription => Command::EndTxnOnSubscriptionResponse(Refusal4 { id, error, message }),
        Kind::TcClientConnectRequest => Command::TcClientConnectResponse(Refusal2 { id, error, message }),
        Kind::WatchTcAssignments => Command::WatchTcAssignmentsUpdate(Refusal3 { id, error, message }),
        Kind::ScalableTopicLookup => Command::ScalableTopicUpdate(Refusal3 { id, error, message }),
        Kind::ScalableTopicSubscribe => Command::ScalableTopicSubscribeResponse(Refusal2 { id, error, message }),
        Kind::WatchScalableTopics => Command::WatchScalableTopicsUpdate(Refusal4 { id, error, message }),
        Kind::WatchTcAssignmentsClose | Kind::ScalableTopicClose | Kind::WatchScalableTopicsClose => return None,
        _ => Command::Error(command::Error { request_id, error: code.into(), message: message? }),
    })
}

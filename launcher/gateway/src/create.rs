//! Finding a node for a new sandbox.

use aenv_cluster::proto::PlaceRequest;
use aenv_cluster::wire::{self, Hint};
use aenv_cluster::{CallError, State, node_number};

use crate::call::{Call, Reply};
use crate::failure::Answer;
use crate::gateway::{Chosen, Gateway, no_node};

/// A node that is short of memory takes a while to say so.
const ATTEMPTS: usize = 6;

pub async fn create(gateway: &Gateway, mut call: Call) -> Answer {
    let (body, is_cold) = (call.json(), call.uri.path().ends_with("-cold"));
    let template = body[if is_cold { "image" } else { "templateID" }].as_str().unwrap_or_default();
    let mut wish = PlaceRequest {
        template: template.strip_prefix("docker://").unwrap_or(template).into(),
        ignores_memory: is_cold || body["memory"] == false,
        memory_mib: body["memoryMB"].as_u64().and_then(|it| it.try_into().ok()).unwrap_or_default(),
        ..Default::default()
    };
    let (mut outcome, mut next) = (Err(no_node()), None);
    for _ in 0..ATTEMPTS {
        let chosen = match next.take() {
            Some(node) => Some(Chosen { node, is_last_resort: true }),
            // If none could run it, any will say why better than the scheduler can.
            None => gateway.choose(&wish).await.or_else(|| gateway.choose_blindly(&wish)),
        };
        let Some(Chosen { node, is_last_resort }) = chosen else { break };
        match gateway.forward(&node, &call).await {
            Ok(Reply { hint: Some(Hint::AnsweredBy(first)), .. }) => {
                match gateway.roster().member(first).filter(|member| member.state != State::Lost) {
                    Some(member) => next = Some(member.contact()),
                    // Whatever it made was lost with it.
                    None => drop(
                        call.headers.insert(wire::GIVEN_UP, first.to_string().try_into().expect("it is hex")),
                    ),
                }
                continue;
            }
            Ok(Reply { response, hint: Some(hint @ (Hint::Refused | Hint::Incompatible)) }) => {
                (outcome, wish.is_fresh) = (Ok(response), hint == Hint::Incompatible);
            }
            Ok(reply) => return Ok(reply.response),
            Err(error @ CallError::Unreached { .. }) => outcome = outcome.or(Err(error.into())),
            Err(error) => return Err(error.into()),
        }
        if is_last_resort {
            break;
        }
        wish.avoid.push(node_number(node.id));
    }
    outcome
}
